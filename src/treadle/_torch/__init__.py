"""Every private name of torch that Treadle uses. A new release of torch is checked here."""
