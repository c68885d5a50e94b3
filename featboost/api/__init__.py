"""One public function for each command. The command line only prints what these return."""
