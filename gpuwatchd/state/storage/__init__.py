"""What outlives a process: the database and the locks in the state folder."""
