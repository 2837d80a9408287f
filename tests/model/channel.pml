// A model of Channel, with SendBuffers' reuse of payload memory. Two ranks each send and receive
// MESSAGES, in any order. Checked: no race on a cell or a payload, every message arrives once and
// in order, and no rank waits for ever.
//
// A staging ring has one block here. That also covers a zero-copy send, whose block is the user's
// buffer, and Protocol::exclusive, since `touch` lets the reader write.

#define CELLS 2
#define MESSAGES 3
// As in the code, the cells do not divide the modulus, and the numbers wrap after the first lap.
#define MODULUS 5
#ifdef WRAP_IN_THE_FIRST_LAP
#define FIRST_COUNT 3
#else
#define FIRST_COUNT 2
#endif
#define LAST_COUNT (FIRST_COUNT + MESSAGES)

#define THREADS 2
#define ATOMICS (2 * CELLS + 2)
#define PLAINS (2 * CELLS + 4)
#define DEPTH (MESSAGES + 1)
#include "memory.pml"

#define SEQUENCE(rank, at) ((rank) * CELLS + (at))
#define TAKEN(rank) (2 * CELLS + (rank))
#define CELL(rank, at) (ATOMICS + (rank) * CELLS + (at))
#define STAGING(rank) (ATOMICS + 2 * CELLS + (rank))
#define PING_PONG(rank) (ATOMICS + 2 * CELLS + 2 + (rank))

#define PEER (1 - me)
#define DRAFT CELL(me, write_at)
#define NEXT CELL(PEER, read_at)
#define ANNOUNCES_NEXT(value) (value == (taken + 1) % MODULUS)
#define FREES_A_CELL(value) (value >= sent + 1 - CELLS)
#define FREES_STAGING(value) (value >= last_staged)

mtype = { inlined, staged, ping_pong };
mtype preferred;
byte payload[LOCATIONS];
byte cell_location[LOCATIONS];
byte cell_taken[LOCATIONS];

// Channel::take and SendBuffers::release.
inline receive() {
  poll(sequence, SEQUENCE(PEER, read_at), HAS_ARRIVED, ANNOUNCES_NEXT);
  d_step {
    touch(NEXT);
    place = cell_location[NEXT];
    assert(place != 0);
    touch(place);
    assert(payload[place] == taken + 1);
    if
    :: place >= PING_PONG(0) -> held[held_count] = place; held_count++
    :: else
    fi;
    delivered = (cell_taken[NEXT] > delivered -> cell_taken[NEXT] : delivered);
    read_at = (read_at + 1) % CELLS;
    taken++;
    place = 0;
    sequence = 0;
    append(TAKEN(me), taken, TAKE)
  }
}

// ChannelSet::send and Channel::post.
inline send() {
  d_step {
    if
    :: preferred == inlined -> place = DRAFT
    :: preferred == ping_pong && held_count > 0 -> held_count--; place = held[held_count]
    :: preferred == ping_pong && held_count == 0 && !allocated -> allocated = true; place = PING_PONG(me)
    :: else -> place = STAGING(me); last_staged = sent + 1
    fi;
    touch(place);
    payload[place] = sent + 1;
    touch(DRAFT);
    cell_location[DRAFT] = place;
#ifdef COPY_OF_TAKEN_RUNS_AHEAD
    cell_taken[DRAFT] = taken + 1;
#else
    cell_taken[DRAFT] = taken;
#endif
    sent++;
    append(SEQUENCE(me, write_at), sent % MODULUS, POST);
    write_at = (write_at + 1) % CELLS;
    place = 0
  }
}

#define MUST_STAGE (preferred == staged || preferred == ping_pong && held_count == 0 && allocated)
#define HAS_ROOM(count) (FREES_A_CELL(count) && (!MUST_STAGE || FREES_STAGING(count)))
#define MAKES_ROOM(count) (sent < LAST_COUNT && !HAS_ROOM(delivered) && HAS_ROOM(count))

proctype rank(byte me) {
  byte sent = FIRST_COUNT, delivered = FIRST_COUNT, taken = FIRST_COUNT;
  byte write_at, read_at, last_staged, place, sequence;
  byte held[2], held_count;
  bool allocated;
  do
  :: atomic { sent < LAST_COUNT && HAS_ROOM(delivered) -> send() }
  :: poll(delivered, TAKEN(PEER), DELIVERED, MAKES_ROOM)
  :: receive()
  :: sent == LAST_COUNT && taken == LAST_COUNT -> break
  od
}

init {
  atomic {
    if
    :: preferred = inlined
    :: preferred = staged
    :: preferred = ping_pong
    fi;
    VALUE(TAKEN(0), 0) = FIRST_COUNT;
    VALUE(TAKEN(1), 0) = FIRST_COUNT;
    run rank(0);
    run rank(1)
  }
}
