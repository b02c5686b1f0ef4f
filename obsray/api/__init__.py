"""Tasks, actors, objects and `init`, as programs call them. `obsray` itself exports these names."""
