openapi: 3.1.0
info:
  title: The shop's orders
  version: "1"
paths:
  /customers/{customer}/orders/{id}:
    get:
      operationId: get_order
      summary: Look up one of the customer's orders.
      parameters:
        - $ref: "#/components/parameters/Customer"
        - $ref: "#/components/parameters/OrderId"
      responses:
        "200":
          $ref: "#/components/responses/Order"
        "404":
          description: The customer has no such order.
  /customers/{customer}/orders/{id}/refund:
    post:
      operationId: refund_order
      summary: Refund all or part of one of the customer's orders.
      parameters:
        - $ref: "#/components/parameters/Customer"
        - $ref: "#/components/parameters/OrderId"
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              required: [amount]
              properties:
                amount: { type: number, description: In dollars }
      responses:
        "200":
          $ref: "#/components/responses/Order"
        "404":
          description: The customer has no such order.
        "422":
          description: The amount is not above 0, or is more than the order's total.
security:
  - key: []
components:
  securitySchemes:
    key: { type: http, scheme: bearer }
  parameters:
    Customer:
      name: customer
      in: path
      required: true
      schema: { type: string }
    OrderId:
      name: id
      in: path
      required: true
      description: The order's id, such as A-1001
      schema: { type: string }
  responses:
    Order:
      description: The order as it now stands.
      content:
        application/json:
          schema:
            type: object
            properties:
              id: { type: string }
              customer: { type: string }
              item: { type: string }
              total: { type: number }
              status: { type: string }
              refunded: { type: number }
