"""Reading reasons in people's own words, as named aspects of which the winner had more or less."""
