cellmesh: 1
metadata:
  name: file-order
  output:
    key: ${{ nodes.put.key }}
    price: ${{ input.price }}
nodes:
  put:
    type: service_call
    service: storage
    op: put
    input:
      key: orders/${{ input.number }}.json
      value: ${{ input }}
