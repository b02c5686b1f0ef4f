"""The methods of `Dataset`, one module for each kind."""
