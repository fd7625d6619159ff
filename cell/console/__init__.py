"""The web console: static files, which call the API as the person who is signed in."""
