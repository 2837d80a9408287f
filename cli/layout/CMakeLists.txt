target_sources(shoal_cli PRIVATE layout.cpp words.cpp)
