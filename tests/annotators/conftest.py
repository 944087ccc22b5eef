import pytest


@pytest.fixture(autouse=True)
def short_card(monkeypatch):
    """The card's audit and plots take most of a commit. The tests that run a command still write them."""
    from data_cards.card.user_text import END, START

    monkeypatch.setattr("data_cards.card.body.dataset_body", lambda draft: f"{START}\n{END}")
