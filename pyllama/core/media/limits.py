"""Where `chat/render/pictures.py` imports this check from."""

from pyllama.core.media.image import check_file_size as check_file_size
