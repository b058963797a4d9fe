"""Races in other people's libraries, explored before and after their fixes, beside frontrun."""
