# The file that openapi.rs takes its tools from.
openapi: 3.0.3
info: { title: Shop, version: "1" }
servers:
  - url: http://127.0.0.1:{port}/v9
    variables: { port: { default: "PORT" } }
paths:
  /customers/{customer}/orders/{id}:
    parameters:
      - { name: customer, in: path, required: true, schema: { type: string } }
      - $ref: "#/components/parameters/Id"
    get:
      operationId: orders/get
      summary: One order.
      parameters:
        - { name: tags, in: query, explode: false, schema: { type: array, items: { type: string } } }
        - { name: country, in: query, schema: { type: string, enum: [NO, DE] } }
        - { name: filter, in: query, schema: { type: object } }
        - { name: X-Trace, in: header, schema: { type: integer } }
        - { name: Api-Version, in: header, required: true, schema: { type: string } }
      responses: { 200: { description: It } }
    put:
      operationId: update
      requestBody:
        content:
          application/json:
            schema:
              allOf:
                - $ref: "#/components/schemas/Part"
                - required: [created, amount]
                  properties:
                    id: { type: string }
                    Customer: { type: string }
                    amount: { type: number, minimum: 0, exclusiveMinimum: true }
    post:
      operationId: refund
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema:
              properties:
                metadata: { type: object }
                to: { type: array, items: { type: string } }
    patch:
      operationId: either
      requestBody:
        content:
          application/json:
            schema: { oneOf: [{ type: array }, { type: object }] }
  /loose:
    get: {}
    put:
      operationId: upload
      requestBody: { content: { multipart/form-data: {} } }
    post:
      operationId: hidden
      requestBody:
        content:
          application/json:
            schema: { anyOf: [{ properties: { customer: {} } }] }
    patch:
      operationId: elsewhere
      parameters: [{ $ref: "other.yaml#/x" }]
components:
  parameters:
    Id: { name: id, in: path, required: true, schema: { type: integer } }
  schemas:
    Part:
      type: object
      properties:
        created: { type: string, readOnly: true }
        note: { type: string, nullable: true, example: unwanted }
        parts: { type: array, items: { $ref: "#/components/schemas/Part" } }
