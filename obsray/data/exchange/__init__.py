"""Operations that move rows between blocks: sort, shuffle, group, join, zip and repartition."""
