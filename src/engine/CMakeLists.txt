shoal_layer(
  SOURCES context.cpp diagnosis.cpp group.cpp helper.cpp operation.cpp plan.cpp progress.cpp
          report.cpp shape.cpp task.cpp transfers.cpp
  USES shoal_kernels shoal_select shoal_transport)
