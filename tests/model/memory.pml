// C++ atomics for spin, which by itself is sequentially consistent.
//
// An atomic location keeps every value that was stored to it. A thread's view says, for each
// location, the oldest that it may still read, and a load picks any from there on. A release
// attaches the thread's view to the value, and an acquire joins it to the reader's.
//
// A plain location only counts its accesses. One whose view misses the last is a data race, which
// is also how a load that is overtaken by a later store shows.
//
// Limits: stores append, which is exact for a location that has one writer or only
// read-modify-writes. A relaxed load never reads from a store that comes later in the interleaving.
// A seq_cst load or store is only an acquire or a release, which allows more than C++ does.
//
// Define THREADS, ATOMICS, PLAINS and DEPTH (values in a history) first. Atomics are numbered from
// 0, and plain locations after them. A thread is a process with a variable `me`.

#define RELAXED 0
#define ACQUIRE 1
#define RELEASE 2
#define ACQ_REL 3
#define SEQ_CST 7

#define LOCATIONS (ATOMICS + PLAINS)
#define NOW (me)
#define PENDING (THREADS + me)     /* What relaxed loads have left for an acquire fence. */
#define FENCED (2 * THREADS + me)  /* NOW, as of the last release fence. */
#define ALL_FENCES (3 * THREADS)   /* What seq_cst fences pass on. */
#define ATTACHED(location, index) (3 * THREADS + 1 + (location) * DEPTH + (index))
#define VIEW(view, location) views[(view) * LOCATIONS + (location)]
#define VALUE(location, index) values[(location) * DEPTH + (index)]
#define NEWEST(location) VALUE(location, newest[location])

byte views[(3 * THREADS + 1 + ATOMICS * DEPTH) * LOCATIONS];
byte values[ATOMICS * DEPTH];
byte newest[LOCATIONS];
byte picked;
hidden byte each, history_fits;

// Merges the first `count` locations of one view into another. A macro, since an inline cannot take
// a conditional expression.
#define join(into, from, count) \
  each = 0; \
  do \
  :: each < count && VIEW(from, each) > VIEW(into, each) -> VIEW(into, each) = VIEW(from, each) \
  :: each >= count -> break \
  :: else -> each++ \
  od; \
  skip

inline observe(location, index, order) {
  VIEW(NOW, location) = index;
  join((order & ACQUIRE -> NOW : PENDING), ATTACHED(location, index), LOCATIONS)
}

inline append(location, value, order) {
  newest[location]++;
  history_fits = newest[location] < DEPTH;
  assert(history_fits);
  NEWEST(location) = value;
  VIEW(NOW, location) = newest[location];
  join(ATTACHED(location, newest[location]), (order & RELEASE -> NOW : FENCED), LOCATIONS)
}

inline load(result, location, order) {
  atomic {
    picked = VIEW(NOW, location);
    do
    :: picked < newest[location] -> picked++
    :: break
    od;
    d_step { result = VALUE(location, picked); observe(location, picked, order); picked = 0 }
  }
}

// Loads until `condition(result)`. Failed polls could only add to the view, so they are left out,
// and a poll that can never succeed is a deadlock.
#define poll(result, location, order, condition) \
  atomic { \
    condition(NEWEST(location)) || condition(VALUE(location, VIEW(NOW, location))) -> \
    picked = VIEW(NOW, location); \
    do \
    :: picked < newest[location] && condition(NEWEST(location)) -> picked++ \
    :: condition(VALUE(location, picked)) -> break \
    od; \
    d_step { result = VALUE(location, picked); observe(location, picked, order); picked = 0 } \
  }

inline store(location, value, order) {
  d_step { append(location, value, order) }
}

// A read-modify-write, within a d_step. It continues the release sequence of the old value.
inline replace(location, value, order) {
  observe(location, newest[location], order);
  append(location, value, order);
  join(ATTACHED(location, newest[location]), ATTACHED(location, newest[location] - 1), LOCATIONS)
}

// Fences alone order atomics, but make no plain access happen before another.
inline fence(order) {
  d_step {
    join(NOW, PENDING, (order & ACQUIRE -> LOCATIONS : 0));
    join(NOW, ALL_FENCES, (order == SEQ_CST -> ATOMICS : 0));
    join(ALL_FENCES, NOW, (order == SEQ_CST -> ATOMICS : 0));
    join(FENCED, NOW, (order & RELEASE -> LOCATIONS : 0))
  }
}

// Reads count as writes, so this is for memory that has one owner at a time.
inline touch(location) {
  assert(VIEW(NOW, location) == newest[location]);
  newest[location]++;
  VIEW(NOW, location) = newest[location]
}
