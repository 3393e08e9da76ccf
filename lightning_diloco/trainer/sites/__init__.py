"""Makes a site's Trainer follow the run: its data, its epochs, its schedules and its validations."""
