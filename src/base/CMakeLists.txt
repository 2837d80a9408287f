shoal_layer(
  SOURCES chip.cpp cores.cpp descriptor.cpp doorbell.cpp endpoint.cpp fail.cpp half.cpp names.cpp
          process.cpp settings.cpp
  USES fmt::fmt Threads::Threads)
