"""What a task is given, the stages that it runs, and what is counted of them."""
