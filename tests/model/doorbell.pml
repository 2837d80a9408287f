// A model of Doorbell, with two threads in Progress::drive and two wakers: a peer in
// GroupTransport::wake_peers, and a thread of the same rank in Doorbell::fence_and_ring. Checked:
// no sleeper is left asleep.
//
// A sleep has no limit here, since that would hide a lost wake-up. Work is published and read
// relaxed, so that the result holds for any kind of work.

#define THREADS 4
#define ATOMICS 3
#define PLAINS 0
#define DEPTH 11
#include "memory.pml"

#define WORK(waker) (waker)
#define WORD 2
#define ARMED 1

bool asleep[2];

inline arm() {
  d_step {
    ticket = NEWEST(WORD) | ARMED;
    replace(WORD, ticket, ARM)
  }
  fence(ARM_FENCE)
}

// The kernel compares and enqueues in one step. We rely on it for no ordering.
inline sleep() {
  d_step { asleep[me] = (NEWEST(WORD) == ticket); ticket = 0 }
  !asleep[me]
}

#ifdef DISARM_WITHOUT_VOIDING_TICKETS
#define DISARMED (word - 1)
#else
#define DISARMED (word + 1)
#endif

// A failed compare-and-swap is relaxed, and its value is not used.
inline ring() {
  load(word, WORD, RING);
  d_step {
    if
    :: (word & ARMED) && NEWEST(WORD) == word -> replace(WORD, DISARMED, WAKE); word = true
    :: else -> word = false
    fi
  }
  if
  :: d_step { word -> asleep[0] = false; asleep[1] = false; word = 0 }
  :: else
  fi
}

// Progress::drive, until the work of one waker is there.
proctype sleeper(byte me) {
  byte ticket;
  bool sleepy, done;
  do
  :: if
     :: sleepy -> arm()
     :: else
     fi;
     load(done, WORK(me), RELAXED);
     if
     :: done -> break
     :: !done && sleepy -> sleep()
     :: else -> sleepy = true
     fi
  od
}

proctype waker(byte me, order) {
  byte word;
  store(WORK(me - 2), true, RELAXED);
  fence(order);
  ring()
}

init {
  atomic {
    run sleeper(0);
    run sleeper(1);
    run waker(2, WAKE_PEERS_FENCE);
    run waker(3, RING_FENCE)
  }
}
