"""The commands `meshkit` and `meshkit-master`."""
