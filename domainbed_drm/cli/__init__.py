"""The command lines. They call the library and print what it gives; nothing in the library imports them."""
