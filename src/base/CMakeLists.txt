shoal_layer(
  SOURCES authentication.cpp cgroup.cpp chip.cpp cores.cpp descriptor.cpp doorbell.cpp endpoint.cpp
          fail.cpp half.cpp interrupt.cpp limits.cpp names.cpp process.cpp settings.cpp
  USES fmt::fmt Threads::Threads PkgConfig::sodium)
