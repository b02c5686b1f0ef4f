"""The queries of `benchmarks.tpch`: each as SQL, which DuckDB and Daft run, and as a dataset.

They are derived from TPC-H's, with its default parameters. `t(name)` reads a table.
"""

from datetime import date
from decimal import Decimal

SQL, DATASETS = {}, {}
PRICE = "l_extendedprice * (1 - l_discount)"


def query(sql):
    def register(function):
        SQL[function.__name__], DATASETS[function.__name__] = sql, function
        return function

    return register


def api():
    """Imported late, since the peers' environment has no obsray."""
    from obsray.data import aggregate, expressions

    col = expressions.col
    return col, aggregate, col("l_extendedprice") * (1 - col("l_discount"))


def within(column, first, after):
    return (column >= first) & (column < after)


def join(left, right, on, right_on, how="inner"):
    return left.join(right, how, on=on, right_on=right_on)


def total(dataset, by, value, name):
    _, agg, _ = api()
    return dataset.with_column(name, value).groupby(by).aggregate(agg.Sum(name, alias_name=name))


@query(f"""
    select l_returnflag, l_linestatus, sum(l_quantity) a, sum(l_extendedprice) b, sum({PRICE}) c,
        sum(cast({PRICE} as decimal(15, 4)) * (1 + l_tax)) d,
        avg(l_quantity) e, avg(l_extendedprice) f, avg(l_discount) g, count(*) h
    from lineitem where l_shipdate <= date '1998-09-02'
    group by l_returnflag, l_linestatus order by l_returnflag, l_linestatus""")
def q1(t):
    col, agg, price = api()
    return (
        t("lineitem")
        .filter(expr=col("l_shipdate") <= date(1998, 9, 2))
        .with_column("price", price)
        .with_column("charge", col("price") * (1 + col("l_tax")))
        .groupby(["l_returnflag", "l_linestatus"])
        .aggregate(
            *map(agg.Sum, ["l_quantity", "l_extendedprice", "price", "charge"]),
            *map(agg.Mean, ["l_quantity", "l_extendedprice", "l_discount"]),
            agg.Count(),
        )
    )


@query(f"""
    select l_orderkey, o_orderdate, o_shippriority, sum({PRICE}) revenue
    from lineitem join orders on l_orderkey = o_orderkey join customer on o_custkey = c_custkey
    where c_mktsegment = 'BUILDING' and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
    group by l_orderkey, o_orderdate, o_shippriority order by revenue desc, o_orderdate limit 10""")
def q3(t):
    col, _, price = api()
    orders = join(t("orders"), t("customer"), "o_custkey", "c_custkey")
    day = date(1995, 3, 15)
    rows = join(t("lineitem"), orders, "l_orderkey", "o_orderkey").filter(
        expr=(col("c_mktsegment") == "BUILDING") & (col("o_orderdate") < day) & (col("l_shipdate") > day)
    )
    sums = total(rows, ["l_orderkey", "o_orderdate", "o_shippriority"], price, "revenue")
    return sums.sort(["revenue", "o_orderdate"], [True, False]).limit(10)


@query("""
    select o_orderpriority, count(*) n from orders
    where o_orderdate >= date '1993-07-01' and o_orderdate < date '1993-10-01'
        and o_orderkey in (select l_orderkey from lineitem where l_commitdate < l_receiptdate)
    group by o_orderpriority order by o_orderpriority""")
def q4(t):
    col, _, _ = api()
    late = t("lineitem").filter(expr=col("l_commitdate") < col("l_receiptdate"))
    orders = t("orders").filter(expr=within(col("o_orderdate"), date(1993, 7, 1), date(1993, 10, 1)))
    return join(orders, late, "o_orderkey", "l_orderkey", "left_semi").groupby("o_orderpriority").count()


@query(f"""
    select n_name, sum({PRICE}) revenue
    from region join nation on r_regionkey = n_regionkey join customer on n_nationkey = c_nationkey
        join orders on c_custkey = o_custkey join lineitem on o_orderkey = l_orderkey
        join supplier on l_suppkey = s_suppkey and n_nationkey = s_nationkey
    where r_name = 'ASIA' and o_orderdate >= date '1994-01-01' and o_orderdate < date '1995-01-01'
    group by n_name order by revenue desc""")
def q5(t):
    col, _, price = api()
    rows = join(t("region"), t("nation"), "r_regionkey", "n_regionkey")
    rows = join(rows, t("customer"), "n_nationkey", "c_nationkey")
    rows = join(rows, t("orders"), "c_custkey", "o_custkey")
    rows = join(rows, t("lineitem"), "o_orderkey", "l_orderkey")
    rows = join(rows, t("supplier"), ["l_suppkey", "n_nationkey"], ["s_suppkey", "s_nationkey"])
    year = within(col("o_orderdate"), date(1994, 1, 1), date(1995, 1, 1))
    rows = rows.filter(expr=(col("r_name") == "ASIA") & year)
    return total(rows, "n_name", price, "revenue").sort("revenue", descending=True)


@query("""
    select sum(l_extendedprice * l_discount) revenue from lineitem
    where l_shipdate >= date '1994-01-01' and l_shipdate < date '1995-01-01'
        and l_discount >= 0.05 and l_discount <= 0.07 and l_quantity < 24""")
def q6(t):
    col, _, _ = api()
    rows = t("lineitem").filter(
        expr=within(col("l_shipdate"), date(1994, 1, 1), date(1995, 1, 1))
        & (col("l_discount") >= Decimal("0.05"))
        & (col("l_discount") <= Decimal("0.07"))
        & (col("l_quantity") < 24)
    )
    return total(rows, None, col("l_extendedprice") * col("l_discount"), "revenue")


@query(f"""
    select n_name, o_year, sum(amount) profit from (
    select n_name, extract(year from o_orderdate) o_year,
        cast({PRICE} as decimal(15, 4)) - ps_supplycost * l_quantity amount
    from lineitem join part on l_partkey = p_partkey
        join partsupp on l_partkey = ps_partkey and l_suppkey = ps_suppkey
        join orders on l_orderkey = o_orderkey join supplier on l_suppkey = s_suppkey
        join nation on s_nationkey = n_nationkey
    where p_name like '%green%') amounts
    group by n_name, o_year order by n_name, o_year desc""")
def q9(t):
    col, _, price = api()
    rows = join(t("lineitem"), t("part"), "l_partkey", "p_partkey")
    rows = join(rows, t("partsupp"), ["l_partkey", "l_suppkey"], ["ps_partkey", "ps_suppkey"])
    rows = join(rows, t("orders"), "l_orderkey", "o_orderkey")
    rows = join(rows, t("supplier"), "l_suppkey", "s_suppkey")
    rows = join(rows, t("nation"), "s_nationkey", "n_nationkey")
    rows = rows.filter(expr=col("p_name").str.contains("green"))
    rows = rows.with_column("o_year", col("o_orderdate").dt.year())
    sums = total(rows, ["n_name", "o_year"], price - col("ps_supplycost") * col("l_quantity"), "profit")
    return sums.sort(["n_name", "o_year"], [False, True])


@query(f"""
    select o_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment, sum({PRICE}) revenue
    from lineitem join orders on l_orderkey = o_orderkey join customer on o_custkey = c_custkey
        join nation on c_nationkey = n_nationkey
    where o_orderdate >= date '1993-10-01' and o_orderdate < date '1994-01-01' and l_returnflag = 'R'
    group by o_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment
    order by revenue desc limit 20""")
def q10(t):
    col, _, price = api()
    rows = join(t("lineitem"), t("orders"), "l_orderkey", "o_orderkey")
    rows = join(rows, t("customer"), "o_custkey", "c_custkey")
    rows = join(rows, t("nation"), "c_nationkey", "n_nationkey")
    quarter = within(col("o_orderdate"), date(1993, 10, 1), date(1994, 1, 1))
    rows = rows.filter(expr=quarter & (col("l_returnflag") == "R"))
    by = ["o_custkey", "c_name", "c_acctbal", "c_phone", "n_name", "c_address", "c_comment"]
    return total(rows, by, price, "revenue").sort("revenue", descending=True).limit(20)


@query("""
    select l_shipmode, sum(case when o_orderpriority in ('1-URGENT', '2-HIGH') then 1 else 0 end) high,
        sum(case when o_orderpriority in ('1-URGENT', '2-HIGH') then 0 else 1 end) low
    from orders join lineitem on o_orderkey = l_orderkey
    where l_shipmode in ('MAIL', 'SHIP') and l_commitdate < l_receiptdate and l_shipdate < l_commitdate
        and l_receiptdate >= date '1994-01-01' and l_receiptdate < date '1995-01-01'
    group by l_shipmode order by l_shipmode""")
def q12(t):
    col, _, _ = api()
    rows = join(t("orders"), t("lineitem"), "o_orderkey", "l_orderkey").filter(
        expr=col("l_shipmode").is_in(["MAIL", "SHIP"])
        & (col("l_commitdate") < col("l_receiptdate"))
        & (col("l_shipdate") < col("l_commitdate"))
        & within(col("l_receiptdate"), date(1994, 1, 1), date(1995, 1, 1))
    )
    rows = rows.with_column("high", col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"]))
    return rows.with_column("low", ~col("high")).groupby("l_shipmode").sum(["high", "low"])


@query("""
    select c_count, count(*) custdist from (
        select c_custkey, count(o_orderkey) c_count from customer
        left join (select o_custkey, o_orderkey from orders where o_comment not like '%special%requests%') o
            on c_custkey = o_custkey
        group by c_custkey) counts
    group by c_count order by custdist desc, c_count desc""")
def q13(t):
    col, agg, _ = api()
    orders = t("orders").filter(expr=~col("o_comment").str.match("%special%requests%"))
    rows = join(t("customer"), orders, "c_custkey", "o_custkey", "left_outer")
    counts = rows.groupby("c_custkey").aggregate(agg.Count("o_orderkey", True, "c_count"))
    return counts.groupby("c_count").count().sort(["count()", "c_count"], descending=True)


@query(f"""
    select sum(case when p_type like 'PROMO%' then {PRICE} else cast(0 as decimal(38, 4)) end) promotions,
        sum({PRICE}) revenue
    from lineitem join part on l_partkey = p_partkey
    where l_shipdate >= date '1995-09-01' and l_shipdate < date '1995-10-01'""")
def q14(t):
    col, _, price = api()
    rows = join(t("lineitem"), t("part"), "l_partkey", "p_partkey")
    rows = rows.filter(expr=within(col("l_shipdate"), date(1995, 9, 1), date(1995, 10, 1)))
    rows = rows.with_column("revenue", price)
    rows = rows.with_column(
        "promotions", col("revenue") * col("p_type").str.starts_with("PROMO").cast("int8")
    )
    return rows.groupby(None).sum(["promotions", "revenue"])


@query("""
    select c_name, o_custkey, o_orderkey, o_orderdate, o_totalprice, quantity
    from orders join (
        select l_orderkey, sum(l_quantity) quantity from lineitem group by l_orderkey) sums on o_orderkey = l_orderkey
        join customer on o_custkey = c_custkey
    where quantity > 300 order by o_totalprice desc, o_orderdate limit 100""")
def q18(t):
    col, agg, _ = api()
    sums = t("lineitem").groupby("l_orderkey").aggregate(agg.Sum("l_quantity", alias_name="quantity"))
    rows = join(join(t("orders"), sums, "o_orderkey", "l_orderkey"), t("customer"), "o_custkey", "c_custkey")
    rows = rows.filter(expr=col("quantity") > 300)
    rows = rows.select_columns(
        ["c_name", "o_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "quantity"]
    )
    return rows.sort(["o_totalprice", "o_orderdate"], [True, False]).limit(100)


_OFFERS = [
    ("Brand#12", ("SM CASE", "SM BOX", "SM PACK", "SM PKG"), 1, 5),
    ("Brand#23", ("MED BAG", "MED BOX", "MED PKG", "MED PACK"), 10, 10),
    ("Brand#34", ("LG CASE", "LG BOX", "LG PACK", "LG PKG"), 20, 15),
]
_ANY_OFFER = " or ".join(
    f"(p_brand = '{brand}' and p_container in {boxes} and l_quantity >= {least} "
    f"and l_quantity <= {least + 10} and p_size >= 1 and p_size <= {size})"
    for brand, boxes, least, size in _OFFERS
)


@query(f"""
    select sum({PRICE}) revenue from lineitem join part on l_partkey = p_partkey
    where l_shipmode in ('AIR', 'AIR REG') and l_shipinstruct = 'DELIVER IN PERSON' and ({_ANY_OFFER})""")
def q19(t):
    col, _, price = api()
    small, medium, large = (
        (col("p_brand") == brand)
        & col("p_container").is_in(boxes)
        & (col("l_quantity") >= least)
        & (col("l_quantity") <= least + 10)
        & (col("p_size") >= 1)
        & (col("p_size") <= size)
        for brand, boxes, least, size in _OFFERS
    )
    rows = join(t("lineitem"), t("part"), "l_partkey", "p_partkey").filter(
        expr=col("l_shipmode").is_in(["AIR", "AIR REG"])
        & (col("l_shipinstruct") == "DELIVER IN PERSON")
        & (small | medium | large)
    )
    return total(rows, None, price, "revenue")


@query("""
    select count(*) n, max(quantity) most
    from (select l_orderkey, sum(l_quantity) quantity from lineitem group by l_orderkey) sums""")
def many_groups(t):
    _, agg, _ = api()
    sums = t("lineitem").groupby("l_orderkey").aggregate(agg.Sum("l_quantity", alias_name="quantity"))
    return sums.groupby(None).aggregate(agg.Count(), agg.Max("quantity"))


@query("select * from lineitem order by l_extendedprice desc, l_orderkey, l_linenumber limit 10")
def sort_take_10(t):
    return (
        t("lineitem").sort(["l_extendedprice", "l_orderkey", "l_linenumber"], [True, False, False]).limit(10)
    )
