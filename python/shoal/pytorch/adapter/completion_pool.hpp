// A thread pool that finishes operations for which nobody waits, and runs futures' callbacks.
// Releasing a tensor or completing a future may take the GIL, and a callback may wait for another
// future. Shoal's progress thread must do neither, since it moves the data of every group.
#pragma once

#include <functional>

namespace shoal::pytorch::completion_pool {

// Runs `task` soon, even if earlier ones block.
void post(std::function<void()> task);

// Waits for the running tasks, and abandons any later ones: once Python has begun to finalise, it
// ends a thread that asks for the GIL, which would abort the process. Call without the GIL.
void close();
bool is_closed();
// Whether the caller is a thread of the pool, and `close` has been waiting for over a second.
bool is_delaying_exit();

}  // namespace shoal::pytorch::completion_pool
