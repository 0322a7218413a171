"""What `unshard.lightning` needs of the Trainer's insides."""
