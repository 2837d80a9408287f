shoal_layer(
  SOURCES authentication.cpp cgroup.cpp chip.cpp cores.cpp doorbell.cpp endpoint.cpp
          fail.cpp half.cpp interrupt.cpp limits.cpp log.cpp machine.cpp mapping.cpp numa.cpp
          process.cpp text.cpp
  USES shoal_support fmt::fmt Threads::Threads PkgConfig::hwloc PkgConfig::sodium)
