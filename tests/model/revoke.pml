// A model of ZeroCopyRead against GroupTransport::fail. A sender fails and reuses its buffer, while
// a reader joins the group and reads two chunks of that buffer. Checked: between threads, no read
// races with the reuse; between processes, no read of the reused buffer is confirmed; the failure's
// text is read without a race; and `fail` returns.
//
// Between processes the read does race with the reuse, as in any sequence lock, and is then thrown
// away. So there the buffer is a relaxed atomic.

#define CHUNKS 2
#define THREADS 2
#define ATOMICS 4
#define PLAINS 2
#define DEPTH (2 * CHUNKS + 1)
#include "memory.pml"

#define HAS_FAILED 0
#define DIRECT_READS 1
#define HAS_JOINED 2
#define HEAP_IS_REUSED 3
#define BUFFER 4
#define FAILURE_TEXT 5

#define HAS_MOVED_ON(value) (value != seen)

bool within_process;

proctype sender(byte me) {
  byte seen, later;
  bool has_joined;
  d_step { touch(FAILURE_TEXT) }
  store(HAS_FAILED, true, FAIL);
  fence(FAIL_FENCE);
  if
  :: !within_process -> store(HEAP_IS_REUSED, true, RELAXED)
  :: else ->
     load(has_joined, HAS_JOINED, RELAXED);
     if
     :: has_joined -> load(seen, DIRECT_READS, FIRST_POLL)
     :: else
     fi;
     if
     :: seen % 2 == 1 -> poll(later, DIRECT_READS, LATER_POLL, HAS_MOVED_ON)
     :: else
     fi;
     d_step { touch(BUFFER) }
  fi
}

inline toggle_reading() {
  counter++;
  store(DIRECT_READS, counter, TOGGLE)
}

proctype reader(byte me) {
  byte counter;
  bool revoked, read_reused;
  store(HAS_JOINED, true, RELAXED);
  do
  :: revoked -> d_step { touch(FAILURE_TEXT) }; break
  :: !revoked && counter == 2 * CHUNKS -> break
  :: else ->
     toggle_reading();
     if
     :: within_process ->
        fence(READ_FENCE);
        load(revoked, HAS_FAILED, FAILED);
        if
        :: !revoked -> d_step { touch(BUFFER) }
        :: else
        fi
     :: else ->
        load(read_reused, HEAP_IS_REUSED, RELAXED);
        fence(CONFIRM_FENCE);
        load(revoked, HAS_FAILED, FAILED);
        assert(revoked || !read_reused)
     fi;
     toggle_reading()
  od
}

init {
  atomic {
    if
    :: within_process = true
    :: within_process = false
    fi;
    run sender(0);
    run reader(1)
  }
}
