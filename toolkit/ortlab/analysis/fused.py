from ortlab.analysis.kinds import fused_slot_name as role

__all__ = ["role"]
