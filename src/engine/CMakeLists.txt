shoal_layer(
  SOURCES execute/slice_map.cpp progress/callbacks.cpp context.cpp execute/worker_pool.cpp diagnose/diagnosis.cpp group.cpp group_failures.cpp
          group_teardown.cpp progress/progress_thread.cpp execute/collective_runner.cpp plan/plan.cpp progress/progress.cpp p2p/receiver.cpp diagnose/report.cpp
          progress/reservation.cpp p2p/sender.cpp  execute/plan_runner.cpp progress/task.cpp diagnose/teardown.cpp progress/thread_state.cpp
          p2p/channels.cpp p2p/point_to_point.cpp diagnose/hang_detector.cpp
  USES shoal_fused shoal_select shoal_transport)
target_compile_options(shoal_engine PRIVATE -fno-plt)
