shoal_layer(
  SOURCES callbacks.cpp context.cpp diagnosis.cpp group.cpp helper.cpp operation.cpp plan.cpp
          progress.cpp report.cpp shape.cpp task.cpp transfers.cpp watch.cpp
  USES shoal_kernels shoal_select shoal_transport)
