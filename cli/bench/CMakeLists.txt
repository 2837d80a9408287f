target_sources(shoal_cli PRIVATE bench.cpp cases.cpp chart.cpp gpu.cpp meter.cpp reference.cpp
                                 report.cpp shape.cpp)
