"""What `ddpffi status` knows of running jobs. Nothing here loads torch or the library."""
