// Threads that finish calls for which nobody waits. Releasing a tensor or completing a future may
// take the GIL, and a future's callback may wait for another future. Shoal's own helper thread
// must do neither, since it moves the data of every group.
#pragma once

#include <functional>

namespace shoal::pytorch::completers {

// Runs `task` soon, even if earlier ones block.
void post(std::function<void()> task);

// Waits for the running tasks, and abandons any later ones: once Python has begun to finalise, it
// ends a thread that asks for the GIL, which would abort the process. Call without the GIL.
void close();
bool are_closed();
// Whether this is one of the threads, and `close` has waited a second for it.
bool is_delaying_exit();

}  // namespace shoal::pytorch::completers
