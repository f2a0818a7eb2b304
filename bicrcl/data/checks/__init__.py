"""What would make DATA teach the wrong thing: it is refused, or left out and counted."""
