target_sources(shoal_cli PRIVATE explain.cpp json.cpp plot.cpp report.cpp text.cpp)
