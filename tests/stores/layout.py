"""Keys and their stored names. Every release must find these entries: never edit, only add."""

STORED_NAMES = {
    "": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "abc": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
    "\u00e9\ud800": "549a1e715e0f64a03efa8402c2c10f31a31a6ef546ece1aa9766c8d511024fb4",
}
