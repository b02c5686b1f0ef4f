"""What runs tasks and actors. Its processes know each other only by the messages of `obsray.wire`."""
