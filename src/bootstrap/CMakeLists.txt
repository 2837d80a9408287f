shoal_layer(
  SOURCES bootstrap.cpp client.cpp handshake.cpp interfaces.cpp launcher.cpp
          listener.cpp master_address.cpp packet.cpp ports.cpp root_info.cpp server.cpp socket.cpp
          store_rendezvous.cpp user_secret.cpp
  USES shoal_settings)
