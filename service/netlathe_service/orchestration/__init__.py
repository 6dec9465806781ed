"""Operations that span the database, the storage and the broker."""
