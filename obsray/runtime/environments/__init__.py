"""Runtime environments: the variables, files and packages that a job, actor or task runs with."""
