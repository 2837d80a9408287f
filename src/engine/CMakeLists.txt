shoal_layer(
  SOURCES buffers.cpp callbacks.cpp context.cpp crew.cpp diagnosis.cpp group.cpp group_failures.cpp
          group_teardown.cpp helper.cpp operation.cpp plan.cpp progress.cpp receiver.cpp report.cpp
          reservation.cpp sender.cpp shape.cpp strand.cpp task.cpp teardown.cpp thread_state.cpp
          transfer_channels.cpp transfers.cpp watch.cpp
  USES shoal_fused shoal_select shoal_transport)
target_compile_options(shoal_engine PRIVATE -fno-plt)
