shoal_layer(
  SOURCES acceptor.cpp ancestors.cpp door.cpp handshake.cpp host.cpp interfaces.cpp launcher.cpp
          master_address.cpp meeting.cpp packet.cpp socket.cpp store_rendezvous.cpp token.cpp
          user_secret.cpp
  USES shoal_settings)
