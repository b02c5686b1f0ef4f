"""How processes talk: framed sockets, gRPC, authentication, and the messages they carry."""
