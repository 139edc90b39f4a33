from ortlab.data.preprocessor import Preprocessor as Schema

__all__ = ["Schema"]
