# Follows a small file of Debezium messages into ./lake. Run it from the top of the repository.
name: shop
source:
  url: examples/shop.jsonl
lake:
  path: ./lake
tables:
  # A change message does not say which columns are the key. A database does, and needs none of this.
  - match: public.orders
    key: [id]
  - match: public.products
    key: [sku]
