// Lane::Borrowing against Mailbox::fail. A lender fails and reuses its buffer, while a reader
// joins the group and borrows two chunks of it. Checked: between threads, no read races with the
// reuse; between processes, no read of the reused buffer is confirmed; the failure's text is read
// without a race; and `fail` returns.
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
#define BORROWING 1
#define HAS_POST 2
#define HEAP_IS_REUSED 3
#define BUFFER 4
#define FAILURE_TEXT 5

#define HAS_MOVED_ON(value) (value != seen)

bool within_process;

proctype lender(byte me) {
  byte seen, later;
  bool has_post;
  d_step { touch(FAILURE_TEXT) }
  store(HAS_FAILED, true, FAIL);
  fence(FAIL_FENCE);
  if
  :: !within_process -> store(HEAP_IS_REUSED, true, RELAXED)
  :: else ->
     load(has_post, HAS_POST, RELAXED);
     if
     :: has_post -> load(seen, BORROWING, FIRST_LOOK)
     :: else
     fi;
     if
     :: seen % 2 == 1 -> poll(later, BORROWING, LATER_LOOK, HAS_MOVED_ON)
     :: else
     fi;
     d_step { touch(BUFFER) }
  fi
}

inline count() {
  counter++;
  store(BORROWING, counter, COUNT)
}

proctype reader(byte me) {
  byte counter;
  bool recalled, read_rubbish;
  store(HAS_POST, true, RELAXED);
  do
  :: recalled -> d_step { touch(FAILURE_TEXT) }; break
  :: !recalled && counter == 2 * CHUNKS -> break
  :: else ->
     count();
     if
     :: within_process ->
        fence(BORROW_FENCE);
        load(recalled, HAS_FAILED, FAILED);
        if
        :: !recalled -> d_step { touch(BUFFER) }
        :: else
        fi
     :: else ->
        load(read_rubbish, HEAP_IS_REUSED, RELAXED);
        fence(CONFIRM_FENCE);
        load(recalled, HAS_FAILED, FAILED);
        assert(recalled || !read_rubbish)
     fi;
     count()
  od
}

init {
  atomic {
    if
    :: within_process = true
    :: within_process = false
    fi;
    run lender(0);
    run reader(1)
  }
}
