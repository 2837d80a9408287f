shoal_layer(
  SOURCES context.cpp group.cpp group_failures.cpp group_order.cpp group_teardown.cpp
          plan/plan.cpp plan/planner.cpp
          execute/chunk_codec.cpp execute/collective_runner.cpp execute/plan_runner.cpp
          execute/routed_runner.cpp execute/worker_pool.cpp
          p2p/channels.cpp p2p/point_to_point.cpp p2p/receiver.cpp p2p/sender.cpp
          progress/callbacks.cpp progress/progress.cpp progress/progress_thread.cpp
          progress/reservation.cpp progress/task.cpp progress/thread_state.cpp
          diagnose/diagnosis.cpp diagnose/hang_detector.cpp diagnose/id_mismatch.cpp
          diagnose/report.cpp diagnose/stragglers.cpp diagnose/survey.cpp diagnose/teardown.cpp
          diagnose/wait_graph.cpp
          trace/call_tracer.cpp trace/trace_file.cpp trace/trace_names.cpp
  USES shoal_moe shoal_select shoal_transport)
target_compile_options(shoal_engine PRIVATE -fno-plt)
