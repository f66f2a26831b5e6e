defaults: [table, _self_]
task:
  path: data/customers.csv
  target: churn
  ignore: [comment]  # written after the customer has left
