shoal_layer(SOURCES host.cpp launcher.cpp local_socket.cpp meeting.cpp packet.cpp token.cpp
            USES shoal_base)
