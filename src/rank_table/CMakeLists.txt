shoal_layer(SOURCES document.cpp file.cpp source.cpp sanitize.cpp table.cpp USES shoal_base)
target_link_libraries(shoal_rank_table PRIVATE nlohmann_json::nlohmann_json)
