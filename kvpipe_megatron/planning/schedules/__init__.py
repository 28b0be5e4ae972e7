"""Pipeline schedules as action lists, and their simulator."""
