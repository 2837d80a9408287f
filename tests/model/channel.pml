// Channel, with Lane's reuse of payload memory. Two ranks each send and receive MESSAGES, in any
// order. Checked: no race on a cell or a payload, every message arrives once and in order, and
// nobody waits for ever.
//
// A staging ring has one block here. A loan is the same, with the user's buffer as that block, and
// so is a claimed payload, since `touch` lets the reader write.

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
#define SHUTTLE(rank) (ATOMICS + 2 * CELLS + 2 + (rank))

#define PEER (1 - me)
#define DRAFT CELL(me, write_at)
#define NEXT CELL(PEER, read_at)
#define ANNOUNCES_NEXT(value) (value == (taken + 1) % MODULUS)
#define FREES_A_CELL(value) (value >= sent + 1 - CELLS)
#define FREES_STAGING(value) (value >= lease)

mtype = { inlined, staged, shuttled };
mtype preferred;
byte payload[LOCATIONS];
byte cell_location[LOCATIONS];
byte cell_taken[LOCATIONS];

// Channel::take and Lane::take_payload.
inline receive() {
  poll(sequence, SEQUENCE(PEER, read_at), HAS_ARRIVED, ANNOUNCES_NEXT);
  d_step {
    touch(NEXT);
    place = cell_location[NEXT];
    assert(place != 0);
    touch(place);
    assert(payload[place] == taken + 1);
    if
    :: place >= SHUTTLE(0) -> held[held_count] = place; held_count++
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

// Lane::send, and Channel::post.
inline send() {
  d_step {
    if
    :: preferred == inlined -> place = DRAFT
    :: preferred == shuttled && held_count > 0 -> held_count--; place = held[held_count]
    :: preferred == shuttled && held_count == 0 && !made -> made = true; place = SHUTTLE(me)
    :: else -> place = STAGING(me); lease = sent + 1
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

#define MUST_STAGE (preferred == staged || preferred == shuttled && held_count == 0 && made)
#define HAS_ROOM(count) (FREES_A_CELL(count) && (!MUST_STAGE || FREES_STAGING(count)))
#define MAKES_ROOM(count) (sent < LAST_COUNT && !HAS_ROOM(delivered) && HAS_ROOM(count))

proctype rank(byte me) {
  byte sent = FIRST_COUNT, delivered = FIRST_COUNT, taken = FIRST_COUNT;
  byte write_at, read_at, lease, place, sequence;
  byte held[2], held_count;
  bool made;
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
    :: preferred = shuttled
    fi;
    VALUE(TAKEN(0), 0) = FIRST_COUNT;
    VALUE(TAKEN(1), 0) = FIRST_COUNT;
    run rank(0);
    run rank(1)
  }
}
