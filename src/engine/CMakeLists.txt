shoal_layer(
  SOURCES buffers.cpp callbacks.cpp context.cpp crew.cpp diagnosis.cpp group.cpp helper.cpp
          operation.cpp plan.cpp progress.cpp report.cpp shape.cpp strand.cpp task.cpp transfers.cpp
          watch.cpp
  USES shoal_fused shoal_select shoal_transport)
target_compile_options(shoal_engine PRIVATE -fno-plt)
