target_sources(shoal_cli PRIVATE bystanders.cpp environment.cpp failures.cpp labeller.cpp
                                 placement.cpp processes.cpp run.cpp signals.cpp supervisor.cpp)
target_link_libraries(shoal_cli PRIVATE Threads::Threads)
